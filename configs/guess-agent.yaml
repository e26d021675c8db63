# The guessing game, played by an agent that knows only the openai client. guess.yaml says how to write the data.
defaults: [guess.yaml]
output_dir: runs/guess-agent
data:
  system_prompt: null  # the agent writes its own
environment:
  name: null
  agent: "tasks/guess_agent.py:play"
  context_tokens: 256
