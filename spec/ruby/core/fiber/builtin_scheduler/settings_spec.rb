# frozen_string_literal: true

require_relative "../../../spec_helper"
require_relative "fixtures/classes"

guard -> { BuiltinSchedulerSpecs.available? } do
  %w[time_slice offload_threshold].each do |name|
    describe "Fiber::BuiltinScheduler##{name}" do
      before { @scheduler = Fiber::BuiltinScheduler.new }

      it "is nil by default" do
        @scheduler.send(name).should be_nil
      end

      it "returns the seconds that were set, as a Float, or nil" do
        [2, 1/4r, nil].map { @scheduler.send("#{name}=", _1).then { @scheduler.send(name) } }.should eql([2.0, 0.25, nil])
      end

      it "refuses anything but a positive number" do
        -> { @scheduler.send("#{name}=", 0) }.should raise_error(ArgumentError)
        -> { @scheduler.send("#{name}=", "1") }.should raise_error(TypeError)
      end
    end
  end

  describe "Fiber::BuiltinScheduler#time_slice=" do
    it "makes a fiber that computes give way" do
      BuiltinSchedulerSpecs.run do |scheduler|
        scheduler.time_slice = 0.001
        fiber = Fiber.schedule { loop { nil } }
        fiber.should.alive?
        fiber.kill.join.should_not.alive?
      end
    end
  end

  describe "Fiber::BuiltinScheduler#thread" do
    it "is nil until the scheduler is installed" do
      Fiber::BuiltinScheduler.new.thread.should be_nil
    end

    it "returns the same thread in the main program and in each fiber" do
      BuiltinSchedulerSpecs.run { |scheduler| Fiber.schedule { scheduler.thread }.value.should equal(Thread.current) }
    end
  end
end
