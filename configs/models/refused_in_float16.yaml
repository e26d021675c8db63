# Families whose forward pass overflows float16, by the model_type of their language model, each with the reason that
# the user is given. The loss scale deals with an overflow in the backward pass.

# As in vLLM's config/model.py
gemma2: &unstable vLLM refuses it as numerically unstable.
gemma3_text: *unstable
glm4: *unstable
plamo2: *unstable

# github.com/unslothai/unsloth/pull/5092
gemma4_text: &gemma4 the activations of Gemma 4's feed-forward layers overflow.
gemma4_unified_text: *gemma4
# github.com/microsoft/onnxruntime-genai/pull/2444
gpt_oss: its activations overflow in the last layers.
# github.com/deepseek-ai/DeepSeek-V2/issues/93, and "Fix FP16 overflow" in vLLM's deepseek_v2.py
deepseek_v2: &deepseek DeepSeek's activations overflow. vLLM scales them down, and transformers does not.
deepseek_v3: *deepseek
deepseek_v32: *deepseek
