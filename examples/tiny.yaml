# From scratch on synthetic scenes, in under a minute on two cores:
#   siglip-train run examples/tiny.yaml --out runs/tiny
# The scenes' words are not private. Remove `vocabulary` for private captions, or the model's
# tokenizer files will contain their words.
model: {preset: tiny, vocabulary: from-captions}
scenes: 1200
recipe: {steps: 200, batch_size: 64}
