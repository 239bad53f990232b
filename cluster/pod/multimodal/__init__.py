"""What a pod does about images, audio and video: it names each item, and reports what an image held."""
