# The base of the examples beside it. Put your own model and data here.
model: tiny
scenes: 1200
recipe: {steps: 200, batch_size: 64}
