# frozen_string_literal: true

# Puts the built-in scheduler in the place of the reference ones. They are
# aliases, since a subclass would not prove the same thing.
%i[Scheduler IOBufferScheduler].each do |name|
  Object.send(:remove_const, name)
  Object.const_set(name, Fiber::BuiltinScheduler)
end

# What the tests use of the reference scheduler beyond the interface.
class Fiber
  class BuiltinScheduler
    def transfer = block(:transfer)

    def waiting
      ObjectSpace.each_object(Fiber).select { |fiber| fiber.backtrace&.first&.end_with?("'Kernel#sleep'") }
    end
  end
end
