# SmolVLM-256M-Instruct learns to count the shapes of one colour, in pictures that tasks/shapes.py draws.
# The set `shuffled` pairs each question with the wrong picture, so it shows what can be had without looking.
output_dir: runs/shapes
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  vision:
    processor_kwargs:
      do_image_splitting: false  # one tile of 64 tokens, and not 17
      size: {longest_edge: 512}  # that of a tile. By default an image is first enlarged to 2,048, which is slow.
data:
  train: {path: "tasks/shapes.py:count_shapes", limit: 3840}
  validation:
    shapes: {path: "tasks/shapes.py:count_shapes", limit: 600, temperature: 0}
    shuffled: {path: "tasks/shapes.py:count_shapes", limit: 600, temperature: 0, kwargs: {shuffled: true}}
rewards: [math]
grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 16
  max_num_steps: 60
  val_period: 15
generation:
  max_new_tokens: 16
optimizer:
  lr: 2.0e-5
  warmup_steps: 3
  decay: linear
checks:  # docs/results.md has a run
  - median(train/token_mult_prob_error) < 1.05
  - val/shapes/reward[-1] > val/shapes/reward[0] + 0.15
  - val/shapes/reward[-1] > 0.317  # the best constant answer gets 0.167
  - val/shuffled/reward[-1] < 0.22
