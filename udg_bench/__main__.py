from udg_bench.cli import main

main(prog_name="udg-bench")
