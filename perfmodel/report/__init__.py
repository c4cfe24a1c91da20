"""Text, figures, traces and launch flags."""
