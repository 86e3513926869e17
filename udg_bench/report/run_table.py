from udg_bench.report.formats.terminal import report as report
