# Scored only after the model is chosen.
model: google/siglip-base-patch16-224
data:
  annotations: data/ucm/dataset.json
  images: data/ucm/images
  split: test
group_by: caption
