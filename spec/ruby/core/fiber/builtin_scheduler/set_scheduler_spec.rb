# frozen_string_literal: true

require_relative "../../../spec_helper"
require_relative "fixtures/classes"

guard -> { BuiltinSchedulerSpecs.available? } do
  describe "Fiber.set_scheduler(:builtin)" do
    it "installs and returns a Fiber::BuiltinScheduler" do
      BuiltinSchedulerSpecs.run do |scheduler|
        scheduler.should be_an_instance_of(Fiber::BuiltinScheduler)
        Fiber.scheduler.should equal(scheduler)
      end
    end

    it "keeps the scheduler if given another symbol" do
      BuiltinSchedulerSpecs.run do |scheduler|
        -> { Fiber.set_scheduler(:other) }.should raise_error(ArgumentError, /:builtin/)
        Fiber.scheduler.should equal(scheduler)
      end
    end

    it "runs other fibers while one waits, and all of them before the thread ends" do
      order = []
      BuiltinSchedulerSpecs.run do
        queue = Thread::Queue.new
        Fiber.schedule { order << queue.pop }
        Fiber.schedule { (order << :first) && (queue << :second) }
      end
      order.should == %i[first second]
    end
  end

  describe "Fiber::BuiltinScheduler#backend" do
    it "names the kernel interface" do
      %i[epoll kqueue].should include(Fiber::BuiltinScheduler.new.backend)
    end
  end

  describe "Fiber::BuiltinScheduler#run" do
    it "runs the fibers to their end and leaves the scheduler open" do
      BuiltinSchedulerSpecs.run do |scheduler|
        fiber = Fiber.schedule { sleep 0 }
        scheduler.run
        [fiber.alive?, scheduler.closed?].should == [false, false]
      end
    end
  end

  describe "Fiber::BuiltinScheduler#close" do
    it "removes the scheduler and raises the first error of a fiber" do
      BuiltinSchedulerSpecs.run do |scheduler|
        %w[first second].each { |message| Fiber.schedule { raise message } }
        -> { scheduler.close }.should raise_error(RuntimeError, "first")
        [scheduler.closed?, Fiber.scheduler].should == [true, nil]
      end
    end
  end
end
