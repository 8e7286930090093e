# One of three trials on the same 640 pairs: all weights are trained.
model:
  checkpoint: google/siglip-base-patch16-224
data: ucm-train.yaml
dev: ucm-val.yaml
recipe: {steps: 20}
evaluate_every: 20
precision: bfloat16
