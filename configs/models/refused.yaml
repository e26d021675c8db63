# Families that cannot be trained, by the model_type in config.json, each with the reason that the user is given.
aria_text: vLLM cannot run the experts of its language model alone.
axk1: vLLM holds norms that transformers does not have, so a weight sync cannot be verified.
blip-2: &needs_image its prompts begin with an image, and it is none of the families that train on images.
dbrx: vLLM's loader cannot find the experts of its own model.
deepseek_v4: vLLM computes its attention only from FP8 weights.
falcon_mamba: &needs_kernels transformers trains its Mamba layers at a usable speed only with kernels that are built at install.
gemma3n_text: vLLM runs its language model alone without the embeddings of each layer, which changes its output.
gpt_bigcode: vLLM runs its multi-query attention with the wrong number of key-value heads.
hrm_text: transformers fuses its attention weights in a way that the loader cannot follow.
inkling_text: vLLM's model needs settings that transformers' config does not have.
jamba: *needs_kernels
laguna: &rope_by_layer vLLM cannot read the rope_parameters that its config has for each kind of layer.
longcat_flash: transformers gives its zero-computation experts weights, which vLLM cannot load.
mamba: *needs_kernels
mamba2: *needs_kernels
mellum: *rope_by_layer
minimax_m3_vl: the loader cannot find its experts under the names that transformers stores them by.
olmo_hybrid: transformers gives its norms other names than vLLM loads.
paligemma: *needs_image
zamba2: *needs_kernels
