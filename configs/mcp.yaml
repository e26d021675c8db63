# Sums, with a calculator on an MCP server. docs/bridges.md says how to name another server.
# First start the server: .venv/bin/python configs/tasks/mcp_calculator_server.py 8000
output_dir: runs/mcp
model:
  name: Qwen/Qwen2.5-0.5B-Instruct  # SmolLM2's chat template shows no tools
data:
  train: {path: "tasks/demo.py:make_sum"}
  validation:
    sums: {path: "tasks/demo.py:make_sum", limit: 32, samples: 2}
environment:
  name: "tasks/mcp_tools.py:Session"
  tool_schemas: "tasks/mcp_tools.py:list_tools"
  kwargs: {server: "http://127.0.0.1:8000/mcp"}
  max_turns: 3
rewards: [math]
grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 30
  val_period: 10
generation:
  max_new_tokens: 192
optimizer:
  lr: 5.0e-6
checks:
  - median(train/token_mult_prob_error) < 1.05
