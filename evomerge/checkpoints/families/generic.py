"""The names that models of many kinds use, in Transformers and in PyTorch at large."""

from evomerge.checkpoints.family import Family

BATCH_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

FAMILY = Family(
    is_common=True,
    modules={"encoder": "encoder", "decoder": "decoder", "ctc": "ctc", "ctc_head": "ctc"},
    module_patterns={
        r"(audio|speech|acoustic|semantic)_\w*(tower|encoder|model)": "encoder",
        r"\w*projector|(audio|length|modality)_(adapt[eo]r|projection)|connector": "projector",
        r"language_model|text_(model|decoder)|transf_decoder|llm": "decoder",
        r"joint(_network)?|joiner": "joint",
    },
    # In this order, since `self_attn_layer_norm` is a norm, and `encoder_attn` is not self-attention.
    roles={
        "norm": (r"(?i)norm|(^|[._])ln([._]|$)",),
        "cross_attention": ("encoder_attn|cross_attn|src_attn",),
        "attention": ("attn|attention",),
        "mlp": (r"\.fc[12]\.|mlp|feed_forward|ffn|\.(intermediate|output)\.dense\.",),
        "embedding": ("embed",),
    },
    inputs=(r"embed(?!_out)|embd|conv\d|feature_|front_?end|subsampl|prenet", r"(^|\.)(wte|wpe|shared)\."),
    statistics=(f"({'|'.join(BATCH_NORM_STATISTICS)})$", r"\.inv_freq$"),
    training_aids=("^n_averaged$",),  # The count of PyTorch's `AveragedModel`.
    output_layers=("lm_head",),
    token_layers=(
        *("embed_tokens", "embed_in", "word_embeddings", "tok_embeddings", "token_embedding", "wte", "shared"),
        *("embed_out", "output_projection", "lm_head.decoder", "predictions", "predictions.decoder", "ctc_head"),
    ),
    ties={"lm_head.weight": "model.embed_tokens.weight"},
    feed_forward={
        "fc2": ("fc1",),
        "w_2": ("w_1",),
        "linear2": ("linear1",),
        "c_proj": ("c_fc",),
        "output_dense": ("intermediate_dense",),
        "output.dense": ("intermediate.dense",),
        "dense_4h_to_h": ("dense_h_to_4h",),
        "down_proj": ("up_proj", "gate_proj", "gate_up_proj"),
    },
    feed_forward_keys=("encoder_ffn_dim", "decoder_ffn_dim", "intermediate_size", "ffn_dim", "n_inner", "d_ff"),
    depth_keys={
        "encoder": (
            *("encoder_layers", "num_encoder_layers", "encoder_num_hidden_layers"),
            *("num_hidden_layers", "n_layer", "n_layers", "num_layers"),  # Of a model with one stack.
        ),
        "decoder": ("decoder_layers", "num_decoder_layers", "decoder_num_hidden_layers"),
    },
    front_end_keys=("num_mel_bins",),
    fixed_keys=("max_source_positions", "max_target_positions", "activation_function", "hidden_act", "scale_embedding"),
)
