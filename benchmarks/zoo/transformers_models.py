"""Architectures from transformers, built small from their configs. Only sizes differ from the defaults."""

from dataclasses import fields
from functools import partial

from benchmarks.zoo import tasks
from benchmarks.zoo.case import Case

WIDTH, DEPTH, HEADS = 64, 4, 4

# Each size under all the names that configs give it. A config takes those that it declares.
SIZES = {
    name: size
    for size, names in [
        (tasks.VOCABULARY, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size"),
        (WIDTH, "hidden_size d_model n_embd dim emb_dim"),
        (DEPTH, "num_hidden_layers n_layer n_layers num_layers"),
        (DEPTH // 2, "encoder_layers decoder_layers num_encoder_layers num_decoder_layers"),
        (
            HEADS,
            "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads",
        ),
        (HEADS // 2, "num_key_value_heads"),
        (WIDTH // HEADS, "head_dim d_kv"),
        (2 * WIDTH, "intermediate_size ffn_dim d_ff dff encoder_ffn_dim decoder_ffn_dim"),
        (2 * tasks.CONTEXT, "max_position_embeddings n_positions max_seq_len"),
        (4, "num_experts num_local_experts n_routed_experts"),
        (2, "num_experts_per_tok"),
        (WIDTH // 2, "moe_intermediate_size shared_expert_intermediate_size"),
    ]
    for name in names.split()
}
TOKENS = {
    "pad_token_id": tasks.PAD,
    "bos_token_id": tasks.BEGIN,
    "decoder_start_token_id": tasks.BEGIN,
    "eos_token_id": tasks.END,
}


def build(head, model_type, **sizes):
    """`head` completes the name of an auto class, as in `build("CausalLM", "llama", hidden_size=128)`."""
    import transformers

    config = transformers.CONFIG_MAPPING[model_type]
    declared = {field.name: field.default for field in fields(config)}
    common = {name: size for name, size in SIZES.items() if name in declared}
    if "rope_parameters" in declared:  # No table to shrink, and the rotation is tuned to the default length.
        common.pop("max_position_embeddings", None)
    # A padding token zeroes an embedding's row, so only models that have one get one.
    tokens = {name: token for name, token in TOKENS.items() if declared.get(name) is not None}
    return getattr(transformers, f"AutoModelFor{head}").from_config(config(**common | tokens | sizes))


def _case(head, task, model_type, steps, **sizes):
    return Case(f"transformers/{model_type}", partial(build, head, model_type, **sizes), task, steps)


def _vision(model_type, steps, side, **sizes):
    task = tasks.digits(side, "pixel_values")
    return _case("ImageClassification", task, model_type, steps, num_labels=tasks.CLASSES, **sizes)


_decoder = partial(_case, "CausalLM", tasks.NEXT_BYTE)
_encoder = partial(_case, "MaskedLM", tasks.MASKED_BYTES)
_encoder_decoder = partial(_case, "Seq2SeqLM", tasks.RESTORE_BYTES, use_cache=False)
_audio = partial(_case, "AudioClassification", num_labels=tasks.CLASSES, classifier_proj_size=WIDTH)

LATENT_ATTENTION = {
    "num_key_value_heads": HEADS,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
T5_DEPTH = {"num_layers": DEPTH // 2}
PATCHES = {"side": 12, "image_size": 12, "patch_size": 4}
STAGES = [16, 32, 48, 64]
TIME_MASKS = {"mask_time_length": 1}
SPEECH = dict(
    conv_dim=[32] * 3, conv_kernel=[10, 3, 2], conv_stride=[5, 2, 1], num_conv_pos_embeddings=8, **TIME_MASKS
)

# fmt: off
DECODERS = [
    _decoder("gpt2", 140),
    _decoder("openai-gpt", 170),
    _decoder("gpt_neo", 250, attention_types=[[["global", "local"], 2]], window_size=16),
    _decoder("gpt_neox", 260),
    _decoder("gptj", 170, rotary_dim=8),
    _decoder("gpt_bigcode", 180),
    _decoder("codegen", 180, rotary_dim=8),
    _decoder("opt", 260),
    _decoder("bloom", 180),
    _decoder("falcon", 260),
    _decoder("mpt", 240),
    _decoder("ctrl", 260),
    _decoder("xglm", 120),
    _decoder("llama", 230),
    _decoder("qwen3", 190),
    _decoder("gemma2", 160, query_pre_attn_scalar=16),
    _decoder("gemma3_text", 170, query_pre_attn_scalar=16),
    _decoder("phi", 210),
    _decoder("phi3", 220),
    _decoder("olmo2", 200),
    _decoder("cohere", 220),
    _decoder("persimmon", 230),
    _decoder("nemotron", 230),
    _decoder("diffllama", 170),
    _decoder("apertus", 150),
]
EXPERTS = [
    _decoder("mixtral", 170, intermediate_size=WIDTH),
    _decoder("qwen2_moe", 160),
    _decoder("olmoe", 150, intermediate_size=WIDTH),
    _decoder("granitemoe", 180, intermediate_size=WIDTH),
    _decoder("deepseek_v3", 140, first_k_dense_replace=1, n_group=2, topk_group=1, **LATENT_ATTENTION),
    _decoder("jetmoe", 120, intermediate_size=WIDTH, kv_channels=16),
    _decoder("gpt_oss", 130, intermediate_size=WIDTH),
    _decoder("llama4_text", 130, intermediate_size=WIDTH, intermediate_size_mlp=2 * WIDTH),
    _encoder_decoder("switch_transformers", 180, num_sparse_encoder_layers=1, num_sparse_decoder_layers=1,
                     decoder_start_token_id=tasks.BEGIN, **T5_DEPTH),
]
STATE_SPACE = [
    _decoder("mamba", 120, state_size=4),
    _decoder("mamba2", 120, num_heads=8, state_size=8, n_groups=1, chunk_size=16),
    _decoder("jamba", 120, mamba_d_state=4, attn_layer_period=2, attn_layer_offset=1),
    _decoder("bamba", 130, attn_layer_indices=[1, 3], **MAMBA_2),
    _decoder("rwkv", 120, context_length=tasks.CONTEXT),
    _decoder("recurrent_gemma", 130, lru_width=WIDTH),
    _decoder("lfm2", 220, full_attn_idxs=[1, 3], block_multiple_of=32),
]
ENCODERS = [
    _encoder("bert", 270),
    _encoder("roberta-prelayernorm", 260),
    _encoder("albert", 350, embedding_size=32),
    _encoder("electra", 260, embedding_size=32),
    _encoder("distilbert", 270, hidden_dim=2 * WIDTH),
    _encoder("deberta", 210),
    _encoder("mpnet", 230),
    _encoder("modernbert", 310, cls_token_id=tasks.BEGIN, sep_token_id=tasks.END),
    _encoder("roformer", 210),
    _encoder("convbert", 170, embedding_size=WIDTH),
    _encoder("fnet", 390),
    _encoder("mobilebert", 250, embedding_size=32, intra_bottleneck_size=32, intermediate_size=WIDTH),
    _encoder("squeezebert", 270, embedding_size=WIDTH),
    _encoder("funnel", 230, block_sizes=[1, 1, 1], num_decoder_layers=1, d_head=16, d_inner=2 * WIDTH),
    _case("MaskedLM", tasks.MASKED_BYTES_WITH_A_GLOBAL_TOKEN, "longformer", 150, attention_window=4),
]
ENCODER_DECODERS = [
    _encoder_decoder("t5", 250, decoder_start_token_id=tasks.BEGIN, **T5_DEPTH),
    _encoder_decoder("umt5", 210, **T5_DEPTH),
    _encoder_decoder("bart", 300),
    _encoder_decoder("pegasus", 300),
    _encoder_decoder("marian", 300),
    _encoder_decoder("m2m_100", 300),
]
VISION = [
    _vision("vit", 300, **PATCHES),
    _vision("beit", 300, **PATCHES),
    _vision("dinov2", 260, **PATCHES),
    _vision("swin", 300, 16, image_size=16, embed_dim=32, depths=[2, 2], num_heads=[2, 4], window_size=2),
    _vision("convnext", 300, 32, hidden_sizes=STAGES, depths=[1, 1, 1, 1]),
    _vision("resnet", 300, 32, embedding_size=16, hidden_sizes=[32, 64, 96, 128], depths=[1, 1, 1, 1]),
    _vision("segformer", 250, 32, hidden_sizes=STAGES, depths=[1, 1, 1, 1], num_attention_heads=[1, 2, 3, 4]),
    _vision("cvt", 170, 16, embed_dim=[16, 32, 64], depth=[1, 2, 3], num_heads=[1, 2, 4]),
]
AUDIO = [
    _audio(tasks.WAVEFORM, "wav2vec2", 160, **SPEECH),
    _audio(tasks.WAVEFORM, "wavlm", 170, **SPEECH),
    _audio(tasks.WAVEFORM, "sew", 260, **SPEECH),
    _audio(tasks.WAVEFORM, "wav2vec2-conformer", 190, num_hidden_layers=2, conv_depthwise_kernel_size=7,
           **SPEECH),
    _audio(tasks.FEATURES, "wav2vec2-bert", 220, num_hidden_layers=2, conv_depthwise_kernel_size=7,
           feature_projection_input_dim=tasks.FRAME_LENGTH, **TIME_MASKS),
    _audio(tasks.FEATURES_TIME_LAST, "whisper", 300, encoder_layers=DEPTH, num_mel_bins=tasks.FRAME_LENGTH,
           max_source_positions=tasks.FRAMES // 2),
    _audio(tasks.SPECTROGRAM, "audio-spectrogram-transformer", 300, num_mel_bins=tasks.FRAME_LENGTH,
           max_length=tasks.FRAMES, patch_size=8, frequency_stride=4, time_stride=4),
]
CASES = [*DECODERS, *EXPERTS, *STATE_SPACE, *ENCODERS, *ENCODER_DECODERS, *VISION, *AUDIO]
# fmt: on
