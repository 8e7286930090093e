# Broad pretraining, continuation on a domain, then fine-tuning on curated pairs.
model: B/16
test: domain/test.yaml
phases:
  - name: pretrain
    data:
      - {annotations: "web/{00000..01023}.tar", weight: 4}
      - {images: classes, templates: ["a photo of a {c}."], weight: 1}
    dev: broad/dev.yaml
    recipe: siglip
  - name: adapt
    data: domain/train.yaml
    dev: domain/dev.yaml
    replay: {data: {annotations: "web/{00000..00031}.tar"}, share: 0.2}
    retention: {pool: broad/dev.yaml, max_loss: 2}
    patience: 3
  - name: curate
    data: {pool: domain/curated.yaml, hard_negatives: mined/negatives.csv}
    dev: domain/dev.yaml
    retention: {pool: broad/dev.yaml, max_loss: 1}
    image: frozen
    text: lora
runtime: {micro_batch: 256, activation_checkpointing: true, compile: true, parallel: fsdp}
save: {every_minutes: 20}
