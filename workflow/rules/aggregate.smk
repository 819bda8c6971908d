rule aggregate:
    """Write results.csv, samples.csv and results.json."""
    input:
        upstream=get_planned("aggregate", "inputs"),
    output:
        get_manifest("aggregate"),
    log:
        get_log("aggregate"),
    retries: 0
    localrule: True
    conda:
        CONDA_ENV
    params:
        **get_command("aggregate"),
    shell:
        RUN
