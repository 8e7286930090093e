# Point `data` at your own, then:
#   siglip-train run examples/finetune.yaml --out runs/finetune
# It trains on the data's train split, chooses on val, and compares with the base model on test.
# Data without splits is divided 80/10/10, keeping groups and near-duplicates together.
model: google/siglip-base-patch16-224
data: my-data/captions.csv
