# The target scale: 300M parameters from scratch, on a billion pairs. THIS HAS NOT BEEN TRAINED.
# See "Model presets" in docs/training.md.
# Point the three data keys at your own, then:
#   sbatch examples/multinode.sbatch examples/target-300m.yaml runs/300m
model: 300M
data: {annotations: "web/{00000..09999}.tar"}
dev: pools/dev.yaml
test: pools/test.yaml
recipe: {preset: siglip, batch_size: 32768, steps: 30518}
evaluate_every: 1000
precision: bfloat16
runtime: {micro_batch: 256}
save: {every_minutes: 20}
