#!/usr/bin/env bash
# The commands behind results/runs. Each skips the cells that have a record.
#
#   results/measure.sh all|STEP [options of `udg-bench run`, such as --data DIR or --dry-run]
#
# A job takes one thread, so start the script once for each core: copies that share a cache split the work.
set -euo pipefail
cd "$(dirname "$0")/.."
export OMP_NUM_THREADS=1
STEPS=(small mae-base mae-base-ideas in-domain office-31 others mae-base-seeds equal-work ablations)
STEPS+=(supervised laptop tuned ideas frozen)
TABLE_4="dimae mae erm moco-v2 simclr-v2 byol adco diul"
OTHERS="moco-v3 dismae cyclemae bss domclp brad dn2a dino swav msn deepall-mi-rotnet deepall-mi-aet"
AT_SMALL="dimae mae domclp simclr-v2 moco-v3 moco-v2 byol adco diul"

run() { udg-bench run --missing --device cpu "$@" ${options[@]+"${options[@]}"}; }

# Rows that are compared share a precision. bf16 is quick only on a CPU that has its instructions.
at_small() { run --preset small --precision bf16 "$@"; }
at_small_in_float32() { run --preset small --precision float32 "$@"; }
at_mae_base() { run --preset mae-base --precision bf16 "$@"; }

# Each command is one row and seed, so that a run that stops leaves whole rows.
small() {
    for seed in 0 1 2; do
        for method in no-pretrain $AT_SMALL; do
            at_small --protocol pacs-cross --evaluator linear --method $method --seeds $seed
        done
    done
    for method in erm $AT_SMALL; do
        at_small --protocol pacs-cross --fractions 10,100 --method $method
    done
}

mae-base() {
    for method in no-pretrain dimae mae; do
        at_mae_base --protocol pacs-cross --method $method --seeds "${1:-0}"
    done
}

# 275 TFLOP is the compute of DiMAE's pretraining.
mae-base-ideas() {
    for change in method.mix=none method.decoders=shared; do
        at_mae_base --protocol pacs-cross --method dimae --targets sketch,cartoon --set $change
    done
    at_mae_base --protocol pacs-cross --method simclr-v2 --targets sketch,cartoon --set budget.tflop=275
}

mae-base-seeds() {
    mae-base 1
    mae-base 2
}

in-domain() {
    for seed in 0 1 2; do
        at_small_in_float32 --protocol pacs-in-domain --method dimae,mae,domclp,moco-v3,no-pretrain --seeds $seed
    done
}

# Office-31 has no download, so --data must name a folder that holds it.
office-31() {
    for seed in 0 1 2; do
        at_small --protocol office-31-cross --evaluator linear --method dimae,mae,domclp,no-pretrain --seeds $seed
    done
}

others() {
    for method in $OTHERS vicreg barlow-twins lejepa; do
        at_small --protocol pacs-cross --evaluator linear --method $method
    done
}

# 9.23 TFLOP is the compute of DiMAE's pretraining.
equal-work() {
    at_small --protocol pacs-cross --evaluator linear --set budget.tflop=9.23 \
        --method simclr-v2,moco-v2,moco-v3,adco,diul,byol
}

ablations() {
    for seed in 0 1 2; do
        for table in decoders augmentation mixing; do
            at_small --protocol pacs-ablation-$table --seeds $seed
        done
    done
    at_small --protocol pacs-ablation-depth
}

supervised() {
    run --protocol pacs-supervised --precision bf16
}

# A method's scores for one seed follow each other, so that a run that stops leaves whole rows.
# Fine-tuning takes as long as pretraining, so only the first seed has it.
laptop() {
    for methods in "no-pretrain $TABLE_4" "$OTHERS"; do
        for seed in 0 1 2; do
            for method in $methods; do
                row="--protocol pacs-cross --preset laptop --method $method --seeds $seed"
                [[ $seed != 0 || " $TABLE_4 " != *" $method "* ]] || run $row
                [[ $method != erm ]] || continue
                run $row --evaluator linear
                run $row --evaluator knn
            done
        done
    done
}

# simclr-v2 is the best method that has three seeds, and sketch is the target with the fewest source images.
tuned() {
    run --protocol pacs-cross --preset laptop --method no-pretrain,dimae,mae,simclr-v2,moco-v3 --evaluator linear \
        --targets sketch --tune 8
}

# DiMAE's two ideas: the decoder for each domain, and the style mix.
ideas() {
    for seed in 0 1 2; do
        run --protocol pacs-ablation-decoders --preset laptop --seeds $seed
        run --protocol pacs-ablation-augmentation --preset laptop --seeds $seed
        run --protocol pacs-cross --preset laptop --method no-pretrain --evaluator linear --seeds $seed  # their control
    done
}

frozen() {
    for weights in "--backbone resnet18.a1_in1k --init imagenet" "--backbone resnet50.a1_in1k --init imagenet" \
        "--init hf-hub:facebook/dinov2-small"; do
        for protocol in pacs-cross pacs-in-domain; do
            for evaluator in linear knn; do
                run --protocol $protocol --preset paper --method no-pretrain $weights --evaluator $evaluator --seeds 0,1,2,3,4
            done
        done
    done
    probe="--protocol pacs-cross --preset paper --method no-pretrain --init imagenet --evaluator linear --seeds 0,1,2,3,4"
    for backbone in deit_small_patch16_224.fb_in1k deit_tiny_patch16_224.fb_in1k; do
        run $probe --backbone $backbone
    done
    # The paper's text draws its labels from the validation split.
    for backbone in deit_small_patch16_224.fb_in1k resnet18.a1_in1k; do
        run $probe --backbone $backbone --set labels.split=val
    done
}

if [[ " all ${STEPS[*]} " != *" ${1:-?} "* ]]; then
    echo "Usage: $0 STEP [options of udg-bench run]. The steps are: all ${STEPS[*]}" >&2
    exit 2
fi
[[ $1 == all ]] || STEPS=("$1")
options=("${@:2}")
for step in "${STEPS[@]}"; do
    "$step"
done
if [[ " $* " != *" --dry-run "* ]]; then
    python results/reference.py
    python results/excerpts.py
    udg-bench leaderboard --out results --format md
    udg-bench plot labels --protocol pacs-cross --preset small --evaluator linear \
        --rows "domclp,dimae,mae,No pretraining (DeiT-Ti, 160 px)" --out results/pacs-cross.png
fi
