from hack.generate.files import ROOT, generated_files

for path, text in generated_files().items():
    (ROOT / path).write_text(text)
