# Train the text tower with mined negatives, then both towers.
model: google/siglip-base-patch16-224
dev: ucm-val.yaml
retention: {pool: coco500.yaml, max_loss: 2}
precision: bfloat16
phases:
  - name: words
    data: {pool: ucm-train.yaml, hard_negatives: mined/negatives.csv}
    image: frozen
    recipe: {steps: 40}
    evaluate_every: 40
  - name: both
    data: ucm-train.yaml
    recipe: {steps: 80}
    evaluate_every: 80
