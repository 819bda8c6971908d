rule score_records:
    """Generate and score, untimed, the records that `score_sample` adds."""
    input:
        upstream=get_planned("score_records", "inputs"),
    output:
        get_manifest("score_records"),
    log:
        get_log("score_records"),
    conda:
        CONDA_ENV
    threads: PARALLEL_THREADS
    resources:
        **get_resources("score_records"),
    params:
        **get_command("score_records", PARALLEL_THREADS),
    shell:
        RUN
