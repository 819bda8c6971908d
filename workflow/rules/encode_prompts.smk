rule encode_prompts:
    """Turn prompts into the token ids that every engine gets."""
    input:
        upstream=get_planned("encode_prompts", "inputs"),
    output:
        get_manifest("encode_prompts"),
    log:
        get_log("encode_prompts"),
    retries: 0
    localrule: True
    conda:
        CONDA_ENV
    params:
        **get_command("encode_prompts"),
    shell:
        RUN
