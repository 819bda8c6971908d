rule export_artifact:
    """Export one engine's artifact at one precision."""
    input:
        upstream=get_planned("export_artifact", "inputs"),
    output:
        get_manifest("export_artifact"),
    log:
        get_log("export_artifact"),
    priority: get_planned("export_artifact", "minutes")  # the longest first
    conda:
        CONDA_ENV
    threads: PARALLEL_THREADS
    resources:
        **get_resources("export_artifact"),
    params:
        **get_command("export_artifact", PARALLEL_THREADS),
    shell:
        RUN
