# Which parts of a trained model to fine-tune. It starts from examples/tiny.yaml's model, and
# divides the scenes as that run did, so neither has trained on the pools.
#   siglip-train run examples/tiny.yaml --out runs/tiny
#   siglip-train study examples/studies/towers.yaml --out runs/towers
base:
  model: ../../runs/tiny/final
  scenes: 1200
  recipe: {steps: 100, batch_size: 64}
search: {lr: [1e-4, 3e-4, 1e-3]}
parts:
  - name: Towers
    compare:
      - {image: train, text: train}
      - {image: frozen, text: train}
      - {image: lora, text: lora, search: {lr: [1e-3, 3e-3, 1e-2]}}
