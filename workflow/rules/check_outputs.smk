rule check_outputs:
    """Score the timed outputs against the references of their dataset."""
    input:
        upstream=get_planned("check_outputs", "inputs"),
    output:
        get_manifest("check_outputs"),
    log:
        get_log("check_outputs"),
    conda:
        CONDA_ENV
    threads: PARALLEL_THREADS
    resources:
        **get_resources("check_outputs"),
    params:
        **get_command("check_outputs", PARALLEL_THREADS),
    shell:
        RUN
