rule measure_speed:
    """Time all the cells of one loaded model, alone on the machine."""
    input:
        upstream=get_planned("measure_speed", "inputs"),
    output:
        get_manifest("measure_speed"),
    log:
        get_log("measure_speed"),
    priority: get_timing_priority
    conda:
        CONDA_ENV
    threads: CORES
    resources:
        **get_resources("measure_speed"),
    params:
        **get_command("measure_speed", CORES),
    shell:
        RUN
