# The paper's five kinds of noise, against clean data.
#   siglip-train study examples/studies/corruption.yaml --out runs/corruption
base: scenes.yaml
search: {lr: [3e-4, 1e-3, 3e-3]}
parts:
  - name: Noise
    compare: {objective: [softmax, sigmoid]}
    at:
      corrupt:
        - {}
        - {image: 0.4}
        - {text: 0.4}
        - {alignment: 0.4}
        - {image: 0.2, text: 0.2}
        - {image: 0.2, text: 0.2, alignment: 0.2}
