//! The Metal, Vulkan and DirectX back end of ferrofuse.
