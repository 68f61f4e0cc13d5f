"""FLUX: its configs, its LoRAs, and the exports of mflux."""
