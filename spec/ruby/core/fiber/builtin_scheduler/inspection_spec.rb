# frozen_string_literal: true

require_relative "../../../spec_helper"
require_relative "fixtures/classes"

guard -> { BuiltinSchedulerSpecs.available? } do
  require "stringio"

  describe "Fiber::BuiltinScheduler" do
    before :each do
      @queue = Thread::Queue.new
    end

    it "lists what each fiber waits for in #waits" do
      BuiltinSchedulerSpecs.run do |scheduler|
        fiber = Fiber.schedule { @queue.pop }
        scheduler.waits.should == [{ fiber: fiber, waiting_for: :queue, target: @queue, events: nil, deadline: nil }]
        @queue.close
      end
    end

    it "prints that, with backtraces, in #dump" do
      BuiltinSchedulerSpecs.run do |scheduler|
        Fiber.schedule { @queue.pop }
        scheduler.dump(output = StringIO.new)
        output.string.should =~ /waits for queue.*inspection_spec\.rb/m
        @queue.close
      end
    end

    it "counts fibers in #stats" do
      BuiltinSchedulerSpecs.run do |scheduler|
        Fiber.schedule { nil }
        Fiber.schedule { sleep 0 }
        scheduler.stats.values_at(:started_fibers, :live_fibers).should == [2, 1]
      end
    end

    it "reports a fiber that runs for longer than #stall_threshold" do
      lambda do
        BuiltinSchedulerSpecs.run do |scheduler|
          scheduler.stall_threshold = 0.001
          Fiber.schedule { Fiber.blocking { sleep 0.02 } }
        end
      end.should output(nil, /has held the thread/)
    end
  end
end
