"""What every part of a process needs: errors, logs, background tasks and files that reload."""
