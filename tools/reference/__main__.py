"""`python -m gensweep.reference`, in the checkout's root, rewrites what is generated."""

from pathlib import Path

from tools.reference.pages import render_files

if __name__ == "__main__":
    for file, text in render_files(Path()).items():
        file.write_text(text, "utf-8")
