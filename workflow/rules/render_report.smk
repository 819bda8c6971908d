rule render_report:
    """Write report.html and summary.md."""
    input:
        upstream=get_planned("render_report", "inputs"),
    output:
        get_manifest("render_report"),
    log:
        get_log("render_report"),
    retries: 0
    localrule: True
    conda:
        CONDA_ENV
    params:
        **get_command("render_report"),
    shell:
        RUN
