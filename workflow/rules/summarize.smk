rule summarize:
    """Show the ranked table, and fail if a cell did."""
    input:
        upstream=get_planned("summarize", "inputs"),
    output:
        get_manifest("summarize"),
    log:
        get_log("summarize"),
    retries: 0
    localrule: True
    conda:
        CONDA_ENV
    params:
        **get_command("summarize"),
    shell:
        RUN
