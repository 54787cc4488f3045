# frozen_string_literal: true

require_relative "../../../spec_helper"
require_relative "fixtures/classes"

guard -> { BuiltinSchedulerSpecs.available? } do
  describe "Fiber.group" do
    it "returns the block's value once the members have ended" do
      member = Fiber.group { |group| group.schedule { sleep 0.001 } }
      member.should_not.alive?
    end

    it "installs a scheduler for the block if the thread has none" do
      Fiber.group { Fiber.scheduler }.should be_kind_of(Fiber::BuiltinScheduler)
      Fiber.scheduler.should be_nil
    end

    it "uses the thread's built-in scheduler" do
      BuiltinSchedulerSpecs.run { |scheduler| Fiber.group { Fiber.scheduler }.should equal(scheduler) }
    end

    it "cancels the members when the block is left early" do
      member = Fiber.group { |group| break group.schedule { sleep } }
      member.should_not.alive?
    end

    it "cancels the block and raises when a member fails" do
      -> { Fiber.group { |group| group.schedule { raise IOError } && sleep } }.should raise_error(IOError)
    end

    it "refuses a limit that is not a positive Integer" do
      -> { Fiber.group(limit: 0) { nil } }.should raise_error(ArgumentError)
      -> { Fiber.group(limit: "1") { nil } }.should raise_error(TypeError)
    end
  end

  describe "Fiber::Group#schedule" do
    it "passes its arguments and returns the fiber" do
      Fiber.group { |group| group.schedule(1, 2) { |left, right| left + right } }.value.should == 3
    end

    it "waits for a free place" do
      Fiber.group(limit: 1) do |group|
        first = group.schedule { sleep 0.001 }
        group.schedule { first.alive? }.value.should be_false
      end
    end

    it "raises after the group has ended" do
      -> { Fiber.group(&:itself).schedule { nil } }.should raise_error(FiberError)
    end
  end

  describe "Fiber::Group#cancel" do
    it "cancels the members, and not the block" do
      Fiber.group { |group| group.schedule { sleep }.tap { group.cancel }.join.alive? }.should be_false
    end

    it "raises Fiber::Group::Cancel in them, which leaves their value nil" do
      member = Fiber.group do |group|
        fiber = group.schedule do
          sleep
        rescue Fiber::Group::Cancel => error
          ScratchPad.record error
          raise
        end
        fiber.tap { group.cancel }
      end
      ScratchPad.recorded.should be_an_instance_of(Fiber::Group::Cancel)
      member.value.should be_nil
    end
  end

  describe "Fiber::Group::Cancel" do
    it "is no StandardError" do
      Fiber::Group::Cancel.superclass.should equal(Exception)
    end
  end

  describe "Fiber#thread" do
    it "returns what Thread.current is in the fiber" do
      member = Fiber.group { |group| group.schedule { Thread.current } }
      member.thread.should equal(member.value)
      Fiber.current.thread.should equal(Thread.current)
    end
  end

  describe "Fiber.join_any" do
    it "returns the first fiber to end, or nil when the limit passes" do
      Fiber.group do |group|
        slow = group.schedule { sleep }
        fast = group.schedule { sleep 0.001 }
        Fiber.join_any([slow, fast]).should equal(fast)
        Fiber.join_any([slow], 0).should be_nil
        group.cancel
      end
    end
  end

  describe "Fiber#background=" do
    it "marks a fiber that keeps no group open" do
      Fiber.group { |group| group.schedule { sleep }.tap { _1.background = true } }.should.background?
    end

    it "marks a fiber that keeps no scheduler open" do
      BuiltinSchedulerSpecs.run { Fiber.schedule { sleep }.tap { _1.background = true } }.should_not.alive?
    end
  end
end
