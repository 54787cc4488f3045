# frozen_string_literal: true

require_relative "../../../spec_helper"
require_relative "fixtures/classes"

guard -> { BuiltinSchedulerSpecs.available? } do
  describe "Fiber#join" do
    it "returns nil when the limit passes, and the fiber once it has ended" do
      BuiltinSchedulerSpecs.run do
        queue = Thread::Queue.new
        fiber = Fiber.schedule { queue.pop }
        fiber.join(0).should be_nil
        queue.close
        fiber.join.should equal(fiber)
      end
    end

    it "refuses a fiber that was not scheduled" do
      -> { Fiber.new { nil }.join }.should raise_error(FiberError)
    end
  end

  describe "Fiber#value" do
    it "returns the block's value" do
      BuiltinSchedulerSpecs.run { Fiber.schedule { sleep(0) && :result }.value }.should == :result
    end

    it "raises the fiber's error, which closing then does not" do
      BuiltinSchedulerSpecs.run { -> { Fiber.schedule { raise IOError }.value }.should raise_error(IOError) }
    end
  end

  describe "Fiber::BuiltinScheduler#on_error" do
    it "gets each error and its fiber" do
      BuiltinSchedulerSpecs.run do |scheduler|
        seen = []
        scheduler.on_error { |error, fiber| seen << [error.class, fiber] }
        fiber = Fiber.schedule { raise IOError }
        seen.should == [[IOError, fiber]]
      end
    end
  end
end
