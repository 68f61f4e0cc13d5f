"""Reading byte ranges: from disks, the Hub, buckets, web servers and memory."""
