rule download_model:
    """Fetch a model's files. Compute nodes often have no internet, so this runs on the submit host."""
    input:
        upstream=get_planned("download_model", "inputs"),
    output:
        get_manifest("download_model"),
    log:
        get_log("download_model"),
    localrule: True
    conda:
        CONDA_ENV
    params:
        **get_command("download_model"),
    shell:
        RUN
