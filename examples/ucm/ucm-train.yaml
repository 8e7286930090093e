# The files in this directory belong to docs/tutorial.md. They expect the data in data/ beside them.
model: google/siglip-base-patch16-224
data:
  annotations: data/ucm/dataset.json
  images: data/ucm/images
  split: train
