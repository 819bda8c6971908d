rule measure_quality:
    """Judge the outputs that were timed, with one load of the source model."""
    input:
        upstream=get_planned("measure_quality", "inputs"),
    output:
        get_manifest("measure_quality"),
    log:
        get_log("measure_quality"),
    conda:
        CONDA_ENV
    threads: CORES
    resources:
        **get_resources("measure_quality"),
    params:
        **get_command("measure_quality", CORES),
    shell:
        RUN
