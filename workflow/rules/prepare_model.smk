rule prepare_model:
    """Merge an adapter, draw random weights, or correct a checkpoint's files."""
    input:
        upstream=get_planned("prepare_model", "inputs"),
    output:
        get_manifest("prepare_model"),
    log:
        get_log("prepare_model"),
    conda:
        CONDA_ENV
    threads: PARALLEL_THREADS
    resources:
        **get_resources("prepare_model"),
    params:
        **get_command("prepare_model", PARALLEL_THREADS),
    shell:
        RUN
