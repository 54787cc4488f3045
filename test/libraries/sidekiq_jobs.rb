# frozen_string_literal: true

# The jobs of test_sidekiq.rb. They report through lists in Redis.
require "sidekiq"
require_relative "guide"

Guide.run("Sidekiq")

Sidekiq.configure_server do |config|
  config.logger.level = :warn
  config.on(:startup) { Sidekiq.logger.warn("Started") }
end

class Job
  include Sidekiq::Job

  private

  def report(list, value) = Sidekiq.redis { |redis| redis.call("RPUSH", list, value) }
end

class BriefJob < Job
  def perform(number)
    Thread.current[:number] = number
    sleep 0.01
    report("done", "#{Thread.current[:number]} #{Thread.current.class} #{Thread.current.native_thread_id}")
  end
end

class FailingJob < Job
  def perform(number) = raise(KeyError, "job #{number}")
end

class StuckJob < Job
  def perform(number)
    report("started", number)
    wait_for_ever
  ensure
    report("ensured", number)
  end

  def wait_for_ever = sleep
end
