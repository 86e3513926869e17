#!/usr/bin/env bash
# The commands behind results/runs. Each skips the cells that have a record.
#
#   results/measure.sh all|STEP [options of `udg-bench run`, such as --data DIR or --dry-run]
#
# A job takes one thread, so start the script once for each core: copies that share a cache split the work.
set -euo pipefail
cd "$(dirname "$0")/.."
export OMP_NUM_THREADS=1
STEPS=(small others equal-work length in-domain ablations office-31 supervised laptop tuned ideas frozen)
BASELINES=moco-v2,simclr-v2,diul,byol,adco,mae
TABLE_4="dimae mae erm moco-v2 simclr-v2 byol adco diul"
OTHERS="moco-v3 dismae cyclemae bss domclp brad dn2a dino swav msn deepall-mi-rotnet deepall-mi-aet"

run() { udg-bench run --missing --device cpu "$@" ${options[@]+"${options[@]}"}; }

small() {
    run --protocol pacs-cross --preset small --method dimae
    run --protocol pacs-cross --preset small --method erm --fractions 10,100
    run --protocol pacs-cross --preset small --method no-pretrain --evaluator linear --seeds 0,1,2
    # The baselines train in bf16, which is quick only on a CPU that has its instructions.
    in_bf16="--protocol pacs-cross --preset small --precision bf16 --method $BASELINES,moco-v3"
    run $in_bf16 --evaluator linear
    run $in_bf16
    for seed in 0 1 2; do
        probe="--protocol pacs-cross --preset small --evaluator linear --seeds $seed"
        run $probe --method simclr-v2,moco-v2,dimae,mae
        run $probe --method adco,diul,byol,moco-v3 --precision bf16
    done
}

others() {
    for method in $OTHERS vicreg barlow-twins lejepa; do
        run --protocol pacs-cross --preset small --evaluator linear --precision bf16 --method $method
    done
}

# DiMAE and MAE do this much work in their 300 steps.
equal-work() {
    run --protocol pacs-cross --preset small --evaluator linear --set budget.tflop=5.82 \
        --method simclr-v2,moco-v2,moco-v3,adco,diul,byol
}

# The encoder is frozen for the first half of the steps, so an earlier score would be the control's.
length() {
    run --protocol pacs-cross --preset small --targets sketch --evaluator linear --method dimae,mae \
        --set budget.steps=2400 --score-at 75
}

in-domain() {
    for seed in 0 1 2; do
        run --protocol pacs-in-domain --preset small --method dimae,mae,moco-v3,no-pretrain --seeds $seed
    done
    run --protocol pacs-in-domain --preset small --method deepall-mi-rotnet,deepall-mi-aet --precision bf16
}

# Their control is the probe without pretraining of the step `small`.
ablations() {
    for seed in 0 1 2; do
        for table in decoders augmentation mixing; do
            run --protocol pacs-ablation-$table --preset small --seeds $seed
        done
    done
    run --protocol pacs-ablation-depth --preset small
}

# Office-31 has no download, so --data must name a folder that holds it.
office-31() {
    probe="--protocol office-31-cross --preset small --evaluator linear"
    run $probe --method dimae,mae,no-pretrain --seeds 0,1,2
    run $probe --method simclr-v2,moco-v2 --seeds 0
    run $probe --method simclr-v2,moco-v2 --seeds 1,2 --precision bf16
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
        --rows simclr-v2,dimae,mae,no-pretrain --out results/pacs-cross.png
fi
