# One of three trials on the same 640 pairs: only the text tower is trained.
model:
  checkpoint: google/siglip-base-patch16-224
  image: frozen
data: ucm-train.yaml
dev: ucm-val.yaml
recipe: {steps: 20}
evaluate_every: 20
precision: bfloat16
