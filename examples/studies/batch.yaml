# A small batch has fewer negatives and more steps. A small pool has only the fewer negatives.
#   siglip-train study examples/studies/batch.yaml --out runs/batch
base: scenes.yaml
search: {lr: [3e-4, 1e-3, 3e-3]}
parts:
  - name: Batch size
    compare: {objective: [softmax, sigmoid]}
    at: {batch_size: [16, 64, 256]}
  - name: Negative pool
    compare: {pool_size: [64, 16]}
    at: {objective: [softmax, sigmoid]}
