"""Push-T (Chi et al., 2023): push a T-shaped block onto its outline, from human demonstrations."""
