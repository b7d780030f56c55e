"""The names under which users set what a finding is about. They only point: behaviour has decided by then."""

NEW_TOKENS = "max_completion_length max_new_tokens max_response_length"
LENGTH = f"{NEW_TOKENS} max_length mask_truncated_completions"
SPECIAL = "add_tokens additional_special_tokens extra_special_tokens skip_special_tokens processing_class"
STOP = "eos_token eos_token_id processing_class"
PROMPT = "apply_chat_template add_generation_prompt add_special_tokens max_prompt_length train_dataset chat_template"
DATA = "train_dataset"
TRAINABLE = "is_trainable peft_config model"
CUTTING = "max_prompt_length truncation_side truncation"
PADDING = "padding_side"
SAMPLING = "temperature top_k top_p min_p do_sample"
PRECISION = "dtype torch_dtype learning_rate lr"
ALL = " ".join((LENGTH, SPECIAL, TRAINABLE, STOP, PROMPT, CUTTING, PADDING, SAMPLING, PRECISION))
