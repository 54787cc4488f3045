# frozen_string_literal: true

# Puts Thread::Light in the place of Thread. RUBYOPT loads it, also into the programs that tests start.
native = Thread
light = Thread::Light

# C code finds Thread::Queue and the like by their paths, which ignore inherited constants.
native.constants(false).each { light.const_set(_1, native.const_get(_1)) unless _1 == :Light }
light.define_singleton_method(:===) { |object| equal?(light) ? object.is_a?(native) : super(object) }
Object.send(:remove_const, :Thread)
Object.const_set(:Thread, light)
