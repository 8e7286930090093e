# For model selection. Images share captions, so those that do are resampled together.
model: google/siglip-base-patch16-224
data:
  annotations: data/ucm/dataset.json
  images: data/ucm/images
  split: val
group_by: caption
