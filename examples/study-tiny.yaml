# Sigmoid against softmax on synthetic scenes, in a few minutes on two cores:
#   siglip-train study examples/study-tiny.yaml --out runs/study-tiny
base:
  # The scenes' words are not private. Remove `vocabulary` for private captions, or the model's
  # tokenizer files will contain their words.
  model: {preset: tiny, vocabulary: from-captions}
  scenes: 1200
  recipe: {steps: 200, batch_size: 32, bias: prior}
search: {lr: [3e-4, 1e-3, 3e-3]}
seeds: 5
parts:
  - name: Objective
    compare: {objective: [softmax, sigmoid]}
