# README.md in this directory has the data layout and the results.
#   siglip-train study examples/studies/objectives.yaml --out runs/objectives
base: flickr.yaml
transfer:
  cifar10: cifar10/test.yaml
search: {lr: [3e-3, 1e-2, 3e-2], scale: [10, 30]}
seeds: 5
keep_models: false
parts:
  - name: Objective
    compare: {objective: [softmax, sigmoid]}
    at:
      - {batch_size: 16, search: {lr: [1e-3, 3e-3, 1e-2], scale: [10, 30]}}
      - {batch_size: 256}
  - name: Negative pool
    compare: {pool_size: [256, 16]}
    at: {objective: [softmax, sigmoid]}
  - name: Bias start
    compare: {bias: [-10, prior, 0, none]}
  - name: Duplicate policy
    compare: {duplicates: [positive, ignore, negative]}
    at: {corrupt: {repeats: 0.5}}
  - name: Negative selection
    compare: {negatives: [all, hardest, uniform-unweighted, easiest], negative_ratio: 16}
  - name: Alignment noise
    compare: {objective: [softmax, sigmoid]}
    at: {corrupt: [{alignment: 0}, {alignment: 0.4}]}
