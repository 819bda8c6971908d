rule build_environment:
    """Build an engine's environment. It needs the package index, so this runs on the submit host."""
    input:
        upstream=get_planned("build_environment", "inputs"),
    output:
        get_manifest("build_environment"),
    log:
        get_log("build_environment"),
    localrule: True
    conda:
        CONDA_ENV
    params:
        **get_command("build_environment"),
    shell:
        RUN
